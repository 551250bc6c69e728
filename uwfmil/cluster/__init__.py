"""Runs a graph of tasks, in a local pool or on Slurm. It knows nothing of what the tasks do.

What is run      graph (a plan and its tasks), step (the work of one task), attempt (runs it and records the end)
What is known    ledger (the state folder), claim (its lock), placement, status, meter (GPU time)
On this machine  local (the pool), processes (starts workers and ranks), worker (what those run)
On Slurm         profile, submit (decides the jobs), batch (one sbatch call), element (what a job runs),
                 scheduler (squeue and the like), executor (submitit), environment (Slurm's variables)
"""
