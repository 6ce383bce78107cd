import os

# For the processes that tests start too: rounding depends on the number of threads, and idle ones spin.
os.environ["OMP_NUM_THREADS"] = "1"
