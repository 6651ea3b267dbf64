"""What runs in and around the application: the `distprof` command and the wrapper.

Start-up time is paid by every rank, so this package takes `_signal` and `_socket` in place
of their public wrappers, and imports the rest of distprof only in its forked helpers.
"""
