"""What the fork server imports and does once, so that the processes forked from it needn't."""

import gc
import importlib.util
import io

gc.disable()  # collections are a fifth of the imports' time
for name in (
    *("evenstep.train", "datasets"),
    *("peft", "sklearn.metrics", "sacrebleu", "rouge_score.rouge_scorer", "seqeval.metrics", "pytest"),
    *("matplotlib.figure", "matplotlib.style", "torch.utils.tensorboard"),
    *("transformers.optimization", "transformers.models.auto.tokenization_auto"),
    *(f"transformers.models.{m}.modeling_{m}" for m in ("bert", "gpt2", "llama", "t5", "vit", "resnet")),
):
    importlib.import_module(name)
if importlib.util.find_spec("bitsandbytes"):  # peft then imports it for any adapter
    importlib.import_module("peft.tuners.lora.bnb")
report = importlib.import_module("evenstep.engine.reporting.report")


def fill_caches():
    """transformers compiles a thousand patterns for its first model, matplotlib loads fonts, and so on."""
    from matplotlib.figure import Figure
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("bert")
    Figure().add_subplot().figure.savefig(io.StringIO(), format="svg")
    report.load_template()


fill_caches()
gc.freeze()  # or each collection in a forked process would copy the server's pages
gc.enable()
