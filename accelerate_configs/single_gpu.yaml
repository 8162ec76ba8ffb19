# One GPU. Choose it with CUDA_VISIBLE_DEVICES.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # or bf16; fp16 on cards older than Ampere
