//! The permissions of a new file in a directory with a default ACL.
//!
//! There HDFS ignores the umask, for a client that also sends the mode without it. Java's does, and `hdfs-native` does
//! not. With a umask of 077, the mask of the inherited ACL would then shut out everyone whom the ACL names.

use hdfs_native::acl::{AclEntry, AclEntryScope, AclEntryType, FsAction};

/// The mode that Java's client would get. `None` if the directory has no default ACL.
pub fn inherited_mode(entries: &[AclEntry]) -> Option<u32> {
    let bits = |r#type: AclEntryType| {
        let entry = entries.iter().find(|entry| {
            entry.scope == AclEntryScope::Default
                && entry.r#type == r#type
                && entry.name.as_ref().is_none_or(String::is_empty)
        })?;
        Some(match entry.permissions {
            FsAction::None | FsAction::Execute => 0,
            FsAction::Write | FsAction::WriteExecute => 2,
            FsAction::Read | FsAction::ReadExecute => 4,
            FsAction::ReadWrite | FsAction::PermAll => 6,
        })
    };
    let group = bits(AclEntryType::Mask).or(bits(AclEntryType::Group))?;
    Some(bits(AclEntryType::User)? << 6 | group << 3 | bits(AclEntryType::Other)?)
}
