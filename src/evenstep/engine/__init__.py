"""The engine: all that train.py and eval.py call. To edit the project, you needn't read further."""

from evenstep.engine.batching.limits import refuse_unfit_decoding
from evenstep.engine.batching.loader import Loader, LocalBatch
from evenstep.engine.check import check_task
from evenstep.engine.data.splits import Split, load_splits
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.distributed.gathering import from_everyone
from evenstep.engine.distributed.launching import Launch
from evenstep.engine.model.building import build_module, make_task
from evenstep.engine.model.module import TaskModule, by_example
from evenstep.engine.model.optimizing import own_optimizer, own_scheduler, schedule_settings
from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.reporting.overview import show_start
from evenstep.engine.run_folder.eval_folder import EvalFolder
from evenstep.engine.run_folder.exporting import checkpoints_as_models
from evenstep.engine.run_folder.monitor import Monitor
from evenstep.engine.run_folder.results import Result
from evenstep.engine.run_folder.run import RunFolder
from evenstep.lib.terminal import Bar
