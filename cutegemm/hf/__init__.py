"""The transformers integration. Importing it registers the quantiser "cutegemm"."""

import transformers

if int(transformers.__version__.split(".")[0]) < 5:
    raise ImportError(
        f"cutegemm.hf needs transformers 5, but {transformers.__version__} is installed. Upgrade "
        'with pip install "transformers>=5", or load the model and call cutegemm.quantize_model.'
    )

from cutegemm.hf import quantizer
from cutegemm.hf.config import Config

__all__ = ["Config", "quantizer"]
