"""Train a model:  accelerate launch train.py [--config recipes/X.yaml] [flags]

`main` is in src/evenstep/train.py: it reads the flags, makes the Accelerator and runs the loop in
src/evenstep/training.py. The TPU launcher imports this file and calls `main` itself.
"""

from evenstep.train import main

if __name__ == "__main__":
    main()
