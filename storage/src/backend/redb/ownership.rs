//! Who may open a new database file. Whoever happens to make it, such as root running
//! `dsh compact`, must not lock the service's user out.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

/// Gives `new` the owner, group and mode of the file that it is to replace.
pub(super) fn copy_from_file(new: &File, old: &Metadata) -> io::Result<()> {
    if let Err(error) = fchown(new, Some(old.uid()), Some(old.gid())) {
        // An owner may be outside their file's group, which is no loss if it has no rights.
        let group_has_rights = old.mode() & 0o070 != 0;
        if new.metadata()?.uid() != old.uid() || group_has_rights {
            return Err(io::Error::other(format!(
                "a new database file cannot be given to user {} and group {}, who own the old \
                 one ({error}); run this as that user, or as root",
                old.uid(),
                old.gid()
            )));
        }
    }
    new.set_permissions(Permissions::from_mode(old.mode() & 0o777))
}

/// Gives a store's first file to the owner of its directory. Only root can do that, and anyone
/// else who may write there keeps the file.
pub(super) fn copy_from_directory(new: &File, directory: &Metadata) {
    if directory.uid() != rustix::process::geteuid().as_raw() {
        fchown(new, Some(directory.uid()), Some(directory.gid())).ok();
    }
}
