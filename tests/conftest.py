import os

# A missing kernel must fail a test, not hand it to Triton.
os.environ["CUTEGEMM_STRICT"] = "1"
