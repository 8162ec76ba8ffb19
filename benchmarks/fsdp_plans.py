"""How large Llamas' steps would be split on 8 GPUs of 80 GB:  python -m benchmarks.fsdp_plans

The models are on the meta device and nothing is computed, so the limits are the planner's own estimates.
"""

import numpy as np

from tests.support.large_llamas import JOBS, llama, plan

if __name__ == "__main__":
    print("| Llama | Token limit | Micro-batches | Fewest possible | The same, with checkpointing |")
    print("|---" * 5 + "|")
    for job in JOBS:
        model = llama(job)
        plain, checkpointed = (
            [f"{limit:,.0f}", f"{np.mean(planned):.1f}", f"{np.mean(needed):.1f}"]
            for limit, planned, needed in (plan(job, model, recomputes) for recomputes in (False, True))
        )
        print(f"| {job} | {' | '.join(plain)} | {'; '.join(checkpointed)} |")
