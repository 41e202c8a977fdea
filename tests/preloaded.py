"""What every test process would otherwise do for itself. It starts no thread, so forking stays safe."""

import gc
import sys
import weakref
from contextlib import suppress
from importlib import import_module

from pydantic import BaseModel

import internals
import onward
from onward.trainer.config.recipe_index import recipes

gc.disable()  # the imports leave almost no garbage

for name in (
    "encodings.idna",
    "processes",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.profiler._cupti_monitor",
    "tensorboard.summary.writer.record_writer",
    "tensorboard.compat.proto.event_pb2",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "lightning",
    "s3fs",  # which Lightning imports in each fit
    "sklearn.metrics",
    "sacrebleu",
    "scipy.signal",
    "onward.cli",
    "onward.tools.fork",
    "onward.tools.replay",
    "onward.tools.status",
    "onward.recipes.digits",
    "onward.recipes.ehr",
    "onward.recipes.glow",
    "onward.recipes.gpt",
    "onward.recipes.spectrogram",
    "onward.recipes.translate",
):
    with suppress(ImportError):
        import_module(name)

for name in onward.__all__:  # each is loaded on first use
    getattr(onward, name)

for module in [module for name, module in sys.modules.items() if name.startswith("onward.")]:
    for model in vars(module).values():
        if isinstance(model, type) and issubclass(model, BaseModel) and model is not BaseModel:
            model.model_rebuild()

recipes()
internals.save_no_sooner_than(600)

for finalizer in weakref.finalize._registry:  # or each fork would unregister torch's operators as it ends
    finalizer.atexit = False

# A fork copies each page that it writes to, if only to count a reference. With the heap's gaps filled, its
# new objects lie together. So do the modules' names, all of which a run reads.
filling = [
    bytes(size) for size in (4000, 1000, 400, 150, 60, 20, 2) for _ in range(min(10**5, 10**7 // size))
]
for name in list(sys.modules):
    sys.modules[name.encode().decode()] = sys.modules.pop(name)

gc.freeze()  # or each fork would walk all of this, and so copy it
gc.enable()
