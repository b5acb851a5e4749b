"""Many runs: the paper's plan and studies, the jobs that execute them, and their report."""
