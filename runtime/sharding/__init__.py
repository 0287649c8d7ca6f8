"""What `gradfuse.distributed` is made of. Nothing else imports it, since it needs Dask."""
