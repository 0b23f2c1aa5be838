import os
P = lambda k, v: type(v)(os.environ.get(k, v))
