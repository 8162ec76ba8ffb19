# DDP on one machine, a process for each GPU. --num_processes sets how many.
# Plain `accelerate launch`, with no config file, does the same on all the GPUs that it finds.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # or bf16; fp16 on cards older than Ampere
