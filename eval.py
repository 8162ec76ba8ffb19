"""Evaluate a model, or predict with it:  accelerate launch eval.py --model RUN_DIR [--eval_data FILE]

`main` is in src/evenstep/eval.py: it reads the flags, makes the Accelerator and runs the pass in
src/evenstep/evaluation.py. The TPU launcher imports this file and calls `main` itself.
"""

from evenstep.eval import main

if __name__ == "__main__":
    main()
