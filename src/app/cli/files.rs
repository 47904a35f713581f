//! The arguments with which a command reaches stored files.

use anyhow::Result;

use super::launch::Launch;
use crate::base::host;
use crate::store::{Address, Login, RealStores, Stores};
use crate::tools::files::{Place, Root};

#[derive(clap::Args)]
pub struct Access {
    #[command(flatten)]
    launch: Launch,
    /// The Kerberos principal to log in as. Without it, the ticket cache is used
    #[arg(long, requires = "keytab")]
    principal: Option<String>,
    /// The keytab of that principal
    #[arg(long, value_name = "FILE", requires = "principal")]
    keytab: Option<String>,
    /// The user to act as
    #[arg(long, value_name = "USER")]
    proxy_user: Option<String>,
}

impl Access {
    pub fn open(&self, urls: &[String]) -> Result<Vec<Root>> {
        let hadoop = self.launch.prepare()?.hadoop;
        let runtime = super::shared::runtime()?;
        let stores = RealStores::new(hadoop.clone());
        let login = self
            .principal
            .as_deref()
            .zip(self.keytab.clone())
            .map(|(principal, keytab)| Login { principal: host::in_principal(principal), keytab });
        let root = |url: &String| {
            let Place { cluster, path: root, url_keys } = Place::of(url, &hadoop, false)?;
            let proxy_user = self.proxy_user.clone();
            let address = Address { login: login.clone(), proxy_user, url_keys, ..Address::new(cluster) };
            Ok(Root::new(runtime, stores.get(&address), address, root))
        };
        urls.iter().map(root).collect()
    }
}
