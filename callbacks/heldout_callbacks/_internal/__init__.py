"""What the checks share: Lightning's private names, loaders, batches and hashing."""
