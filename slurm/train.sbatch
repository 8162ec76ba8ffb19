#!/bin/bash
# Trains on several machines, and survives the time limit and preemption:
#   sbatch slurm/train.sbatch --config recipes/chat.yaml [flags]
# Submit it from the checkout, with the environment activated. Every machine must see the run folder.
# If the machines can't reach the Hub, cache the model first (hf download NAME), and export HF_HUB_OFFLINE=1.
#SBATCH --job-name=evenstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

RUN=${RUN:-runs/slurm-$SLURM_JOB_ID}  # a requeued job keeps its id
FIRST_MACHINE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
LAUNCHER_PID=$(mktemp)
# On preemption, Slurm's SIGTERM reaches the launcher too. It would allow the workers only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}

# The launcher doesn't pass SIGUSR1 on, so signal its children. This script runs on the first machine,
# and one process is enough: all agree on a step and save.
stopping=
trap 'stopping=1; pkill -USR1 -P "$(cat "$LAUNCHER_PID")"' USR1

# In some versions of Slurm, srun doesn't inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c '
    [ "$SLURM_NODEID" = 0 ] && echo $$ > "$0"
    exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' "$LAUNCHER_PID" \
    --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$FIRST_MACHINE" --main_process_port "${PORT:-29500}" \
    train.py --output_dir "$RUN" --resume "$@" &
step=$!

wait $step
status=$?
if [ -n "$stopping" ]; then  # the signal cut the first wait short
    wait $step
    status=$?
    [ $status = 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
rm -f "$LAUNCHER_PID"
exit $status
