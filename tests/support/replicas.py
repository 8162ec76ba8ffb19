"""A stand-in for a TPU with several chips:  replicas.py COUNT (launch ... | notebook FLAGS)

XLA's CPU client has no collectives between processes. So each replica is a process with one real XLA:CPU
device, and the all-reduce that torch_xla builds its other collectives on goes over gloo. Accelerate is told
that this is a TPU. torch_xla never is: it would go looking for one.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", CPU_NUM_DEVICES="1")

import accelerate.commands.accelerate_cli
import evenstep.train  # once, before the fork
import torch
import torch_xla
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.distributed import xla_multiprocessing


def pose_as_a_tpu():
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "accelerate" and "is_torch_xla_available" in vars(module):
            module.is_torch_xla_available = lambda check_is_tpu=False, check_is_gpu=False: not check_is_gpu


def become_replica(index, count, meeting_place, function, arguments):
    store = torch.distributed.FileStore(meeting_place, count)
    peers = torch.distributed.ProcessGroupGloo(store, index, count, timedelta(seconds=180))

    def all_reduce(operation, given, scale=1.0, groups=None, pin_layout=True):
        assert operation == "sum"
        single = isinstance(given, torch.Tensor)
        torch_xla.sync()
        totals = []
        for tensor in [given] if single else given:
            assert tensor.device.type == "xla", "a TPU's collectives take only its own tensors"
            total = tensor.detach().cpu().contiguous()
            peers.allreduce(total).wait()
            totals.append((total * scale).to(total.dtype) if scale != 1 else total)
        if single:
            return totals[0].to(given.device)
        for tensor, total in zip(given, totals):
            tensor.detach().copy_(total.to(tensor.device))
        return given

    xla_model.all_reduce = all_reduce
    runtime._ORDINAL, runtime._WORLD_SIZE = index, count
    os.environ.update(PJRT_LOCAL_PROCESS_RANK=str(index), PJRT_LOCAL_PROCESS_COUNT=str(count))
    with ThreadPoolExecutor(1) as pool:  # torch_xla never calls it in the main thread
        pool.submit(function, index, *arguments).result()


def main(count, how, *words):
    pose_as_a_tpu()

    with tempfile.TemporaryDirectory() as folder:

        def spawn(function, args=(), **_):
            given = (int(count), f"{folder}/store", function, args)
            torch.multiprocessing.start_processes(become_replica, given, int(count), start_method="fork")

        xla_multiprocessing.spawn = spawn
        if how == "notebook":
            os.environ.update(KAGGLE_STAND_IN="1", TPU_NAME="stand-in")
            accelerate.notebook_launcher(evenstep.train.main, (words,), num_processes=int(count))
        else:
            sys.argv = ["accelerate", how, *words]
            accelerate.commands.accelerate_cli.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
