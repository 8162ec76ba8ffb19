# DDP on several machines. Run the same command on each, adding --machine_rank and the first
# machine's --main_process_ip. num_processes is the total over all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # or bf16; fp16 on cards older than Ampere
