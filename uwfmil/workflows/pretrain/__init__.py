"""`uwfmil pretrain`: one task of several ranks."""
