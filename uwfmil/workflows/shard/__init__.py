"""`uwfmil shard`. plan.py lists the images, and the stages in steps/ scan, select, pack and index them."""
