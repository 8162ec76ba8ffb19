"""Teach a small language model a larger one's probabilities for each next token, beside the true token.

accelerate launch train.py --config recipes/distillation.yaml
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evenstep import option
from evenstep.tasks import CausalLM

IGNORED = -100


class Distillation(CausalLM):
    @dataclass
    class Options(CausalLM.Options):
        teacher: str = option("openai-community/gpt2", "A model with the student's tokenizer.", is_model=True)
        temperature: float = option(2.0, "Softens both models' probabilities.", least=1e-3)
        teacher_weight: float = option(0.5, "Of the divergence from the teacher.", least=0)
        text_weight: float = option(0.5, "Of the cross-entropy on the text itself.", least=0)

    def build_companion(self, model: nn.Module) -> nn.Module:
        return self.load_frozen(self.options.teacher)

    def loss(self, logits: Tensor, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Both are summed over an example's targets. The perplexity comes from the cross-entropy alone."""
        temperature = self.options.temperature
        with torch.no_grad():
            taught = batch["companion"](**batch["inputs"]).logits
        size = min(logits.shape[2], taught.shape[2])  # either may have spare rows in its head
        own, taught = ((one[..., :size].float() / temperature).log_softmax(dim=2) for one in (logits, taught))
        divergence = (taught.exp() * (taught - own)).sum(dim=2).masked_fill(batch["labels"] == IGNORED, 0)
        return {
            "ce": self.options.text_weight * super().loss(logits, batch),
            # Softening shrinks the gradient by the temperature's square.
            "kl": self.options.teacher_weight * temperature**2 * divergence.sum(dim=1),
        }
