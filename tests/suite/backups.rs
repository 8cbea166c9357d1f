//! Backing up and restoring, beside whatever else is running.
