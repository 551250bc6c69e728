"""uwfmil"""
