"""`uwfmil pretrain`. plan.py checks the request, and starts the one task of step.py on one or more ranks."""
