"""What every package needs: settings, errors, messages, hashes and files. It knows nothing of images or models."""
