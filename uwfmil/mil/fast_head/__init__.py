"""A speed-up of one case: a head on frozen features, trained one bag a step.

Such a step is so small that calling kernels costs more than their arithmetic. So the features are held in memory,
the paper's gradients are written out, Adam works on one flat buffer, and a GPU replays the steps as a CUDA graph.
Nothing here changes what is learned: the tests hold it to `mil/trainer.py`.
"""
