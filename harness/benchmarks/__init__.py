"""The cases of `harness.speed`.

Each writes its synthetic inputs to the working directory, and returns the jobs to time.
"""
