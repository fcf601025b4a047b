"""Making LMDBs and mean files, from published data sets or from images. Does not import torch."""
