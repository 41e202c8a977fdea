"""Run folders at s3://. Imported only when one is opened, because s3fs is an extra and slow to load.

obstore would need less code, but version 0.12 cannot free old versions or abort the uploads that a kill left,
and it hangs in a forked worker. With it, a write that is cut after its headers empties the file on SeaweedFS.
"""
