# A process for each TPU chip of this machine. For bf16, pass --mixed_precision bf16 to train.py.
compute_environment: LOCAL_MACHINE
distributed_type: XLA
main_training_function: main
num_machines: 1
num_processes: 8  # the launcher requires it, but torch_xla finds the chips by itself
mixed_precision: "no"
downcast_bf16: "no"
