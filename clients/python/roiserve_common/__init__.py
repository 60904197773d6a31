"""What the server and the Python client share. It is installed with each, and is not public.

It needs no PyTorch. Only `boxes` and `merge` import NumPy at once: the client may lack it.
"""
