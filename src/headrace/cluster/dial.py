"""Changing torch's thread count in the middle of a training step."""

import torch


class ThreadDial:
    """torch's count belongs to the thread that sets it, so the model's own hooks apply ours."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.count = torch.get_num_threads()
        """May be set from any thread."""
        for module in model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_pre_hook(self._apply)
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.device.type == "cpu":
                parameter.register_post_accumulate_grad_hook(self._apply)

    def _apply(self, *_: object) -> None:
        if torch.get_num_threads() != self.count:
            torch.set_num_threads(self.count)
