"""`uwfmil shard`. plan.py lists the images, and steps.py scans, selects, packs and indexes them."""
