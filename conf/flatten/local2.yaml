# Windows of 2x2, one after another. Any other side works too, as in local7.
name: local2
