"""Every way to pool a bag."""

from uwfmil.heads.pooling.attending import Attending, Gated, Transformer
from uwfmil.heads.pooling.fixed import Max, Mean, MeanMax, Whole

POOLINGS = {each.name: each for each in (Attending(), Gated(), Transformer(), Mean(), Max(), MeanMax(), Whole())}
