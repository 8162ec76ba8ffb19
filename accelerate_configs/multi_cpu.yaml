# Several CPU processes joined by gloo: a way to try multi-device code on a laptop.
# --num_processes sets how many.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # MULTI_CPU would silently start one process
gpu_ids: "-1,-1"             # hides every GPU; the launcher wants two entries
num_machines: 1
num_processes: 2
mixed_precision: "no"
