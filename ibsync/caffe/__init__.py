"""Caffe's files, layers, nets, data and update rules, on torch. Knows no network.

`config` and `snapshot` work without torch; `net`, `solver` and `module` import it.
"""
