"""What every build's child would otherwise import or work out on first use. The fork server does it once."""

import contextlib
import importlib

# One model brings in the code that all models share.
for _module in (
    "model_executors.native.opening",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(_module)

# transformers 5 compiles the renaming rules of all its models when it first loads one. Version 4 has none.
with contextlib.suppress(ImportError, AttributeError):
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
