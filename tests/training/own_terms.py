"""For imports=: models with `extra_losses`."""

from timm.models import register_model

from localformer.models import Localformer


class Penalised(Localformer):
    def _penalise(self, module, inputs, tokens):
        self.penalty = tokens.square().mean()

    def extra_losses(self):
        return {"size": self.weight * self.penalty, "bias": self.blocks[0].mlp.fc1.bias.sum().square()}


class Rewarded(Penalised):
    def extra_losses(self, losses):
        assert not losses.requires_grad
        return {"task": losses.mean(), "images": losses.new_tensor(len(losses))}


@register_model
def penalised(weight=1.0, rewarded=False, pretrained=False, **arguments):
    own = {key: value for key, value in arguments.items() if not key.startswith(("pretrained", "cache"))}
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 4, "num_heads": 1}
    model = (Rewarded if rewarded else Penalised)(**sizes | own)
    model.weight = weight
    model.blocks[0].register_forward_hook(model._penalise)
    return model
