import os

# The arrays in these tests are small, and BLAS's spinning threads would only slow the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
