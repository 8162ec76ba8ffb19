# FSDP2: weights, gradients and optimizer state are sharded over the GPUs, layer by layer.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"  # or bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true  # the main process loads the weights, and sends each its shards
  fsdp_offload_params: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
