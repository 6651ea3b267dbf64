"""What the wrapper and the rest of distprof share.

Every rank imports this package, part of it before its application starts. So it uses only
the quickest parts of the standard library: no typing, dataclasses, re, enum or argparse.
"""
