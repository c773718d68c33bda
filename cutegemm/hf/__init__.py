"""The transformers integration. Importing it registers a quantiser and an attention back end."""

import transformers

if int(transformers.__version__.split(".")[0]) < 5:
    raise ImportError(
        f"cutegemm.hf needs transformers 5, but {transformers.__version__} is installed. Upgrade "
        'with pip install "transformers>=5", or load the model and call cutegemm.quantize_model.'
    )

from cutegemm.hf import attention, quantizer, saving
from cutegemm.hf.cache import Fp8Cache
from cutegemm.hf.config import Config

__all__ = ["Config", "Fp8Cache", "attention", "quantizer", "saving"]
