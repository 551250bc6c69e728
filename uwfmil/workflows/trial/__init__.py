"""`uwfmil doctor --gpu`: each fast path against its plain form, here or in a job."""
