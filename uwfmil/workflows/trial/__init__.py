"""`uwfmil doctor --gpu`: a trial of each fast path against its plain form, here or in a Slurm job."""
