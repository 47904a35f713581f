//! What `flume-ng` would have set up before starting Java: environment, system properties and Hadoop's XML.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use crate::app::agent::Origin;
use crate::app::config::{self, Context, Loaded};
use crate::java::hadoop;
use crate::java::time::MachineZone;

#[derive(clap::Args)]
pub struct Launch {
    /// The directory with Hadoop's XML files, and perhaps a flume-env.sh
    #[arg(short, long = "conf", value_name = "DIR", env = "FLUME_CONF_DIR")]
    conf: Option<PathBuf>,
    /// A Java system property, such as -Dflume.monitoring.port=34545
    #[arg(short = 'D', value_name = "KEY=VALUE")]
    properties: Vec<String>,
    /// Searched for Hadoop's XML files
    #[arg(short = 'C', long, hide = true)]
    classpath: Option<String>,
    #[arg(long, hide = true)]
    plugins_path: Option<String>,
}

#[derive(clap::Args)]
pub struct Configuration {
    /// The configuration file. If you give several, later ones override earlier ones
    #[arg(short = 'f', long = "conf-file", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The agent to use, if the file has several
    #[arg(short, long)]
    pub name: Option<String>,
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub launch: Launch,
}

#[derive(clap::Args)]
pub struct StateDir {
    /// The directory for the journals of memory channels, and for the socket that `status` uses [default: ~/.local/state/millpond]
    #[arg(long, value_name = "DIR", env = "MILLPOND_STATE_DIR")]
    pub state_dir: Option<PathBuf>,
}

impl StateDir {
    pub fn get(&self) -> Option<PathBuf> {
        let xdg = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let usual = || Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("millpond"));
        std::path::absolute(self.state_dir.clone().or_else(usual)?).ok()
    }
}

impl Configuration {
    pub fn context(&self) -> Result<Context> {
        let Environment { properties, variables, home, working_dir, hadoop } = self.launch.prepare()?;
        // `flume-env.sh` may have set it.
        let state = StateDir {
            state_dir: self.state.state_dir.clone().or_else(|| variables.get("MILLPOND_STATE_DIR").map(PathBuf::from)),
        };
        let [property, variable] =
            [properties.get("user.timezone"), variables.get("TZ")].map(|text| text.map(String::as_str));
        let zone = MachineZone::find(property, variable, Path::new("/etc"))?;
        let variable = |name: &str| variables.get(name).map(PathBuf::from);
        let of_hive =
            [self.launch.conf.clone(), variable("HIVE_CONF_DIR"), variable("HIVE_HOME").map(|home| home.join("conf"))]
                .into_iter()
                .flatten();
        let hive_dirs = of_hive
            .chain(hadoop.files.iter().filter_map(|file| Some(file.parent()?.to_owned())))
            .chain(["/etc/hive/conf".into()])
            .collect();
        Ok(Context {
            hive_dirs,
            has_kafka: cfg!(feature = "kafka"),
            properties,
            variables,
            state_dir: state.get(),
            home,
            working_dir,
            zone,
            hadoop,
        })
    }

    pub fn load(&self) -> Result<(Loaded, Context)> {
        ensure!(!self.files.is_empty(), "name the configuration file with -f FILE");
        let context = self.context()?;
        let files = Origin(self.files.clone()).read()?;
        Ok((config::load(&files, self.name.as_deref(), &context, chrono::Utc::now().timestamp_millis()), context))
    }

    /// For a command that has no use for a configuration with errors.
    pub fn runnable(&self) -> Result<(config::Agent, Context)> {
        let (loaded, context) = self.load()?;
        for finding in loaded.findings.iter().filter(|finding| finding.severity == config::Severity::Error) {
            std::io::Write::write_all(&mut std::io::stderr(), finding.to_string().as_bytes())?;
        }
        ensure!(loaded.errors() == 0, "the configuration has {} error(s)", loaded.errors());
        Ok((loaded.agent, context))
    }
}

pub struct Environment {
    properties: BTreeMap<String, String>,
    variables: BTreeMap<String, String>,
    home: PathBuf,
    working_dir: PathBuf,
    pub hadoop: Arc<hadoop::Conf>,
}

impl Launch {
    /// Changes the process's environment, so no other thread may run yet.
    pub fn prepare(&self) -> Result<Environment> {
        if let Some(dir) = &self.conf {
            ensure!(
                !dir.is_file(),
                "-c takes a directory, and {} is a file. The properties file is given with -f",
                dir.display()
            );
            source(&dir.join("flume-env.sh"))?;
        }
        let variables: BTreeMap<_, _> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        let options = ["JAVA_OPTS", "FLUME_JAVA_OPTS"]
            .into_iter()
            .filter_map(|name| variables.get(name))
            .flat_map(|options| options.split_whitespace());
        let settings =
            options.filter_map(|option| option.strip_prefix("-D")).chain(self.properties.iter().map(String::as_str));
        let properties: BTreeMap<_, _> = settings
            .map(|setting| setting.split_once('=').unwrap_or((setting, "")))
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        for (property, variable) in
            [("java.security.krb5.conf", "KRB5_CONFIG"), ("HADOOP_USER_NAME", "HADOOP_USER_NAME")]
        {
            if let Some(value) =
                properties.get(property).filter(|_| property != variable || !variables.contains_key(variable))
            {
                set_variable(variable.as_ref(), value.as_ref());
            }
        }
        let working_dir = std::env::current_dir().context("the working directory is gone")?;
        let home = properties
            .get("user.home")
            .map(PathBuf::from)
            .or_else(std::env::home_dir)
            .unwrap_or_else(|| working_dir.clone());
        let mut with_javas_own = BTreeMap::from(
            [("user.home", &home), ("user.dir", &working_dir), ("java.io.tmpdir", &"/tmp".into())]
                .map(|(name, path)| (name.to_owned(), path.display().to_string())),
        );
        with_javas_own.extend(variables.get("USER").map(|user| ("user.name".to_owned(), user.clone())));
        with_javas_own.extend(properties.clone());
        let hadoop = hadoop::Conf::load(
            &self.hadoop_dirs(&variables),
            &hadoop::Variables { properties: &with_javas_own, environment: &variables },
        )?;
        Ok(Environment { properties, variables, home, working_dir, hadoop: Arc::new(hadoop) })
    }

    fn hadoop_dirs(&self, variables: &BTreeMap<String, String>) -> Vec<PathBuf> {
        let class_path = self
            .classpath
            .iter()
            .chain(variables.get("FLUME_CLASSPATH"))
            .flat_map(|path| path.split(':'))
            .filter(|dir| !dir.is_empty());
        let named = class_path.chain(variables.get("HADOOP_CONF_DIR").map(String::as_str)).map(PathBuf::from);
        let mut dirs: Vec<_> = self.conf.clone().into_iter().chain(named).collect();
        if !["core-site.xml", "hdfs-site.xml"].iter().all(|name| dirs.iter().any(|dir| dir.join(name).exists())) {
            dirs.extend(installed_hadoop(variables));
        }
        dirs
    }
}

/// `flume-ng` asks the `hadoop` command for its class path. That fails once Java is gone, so the places where the
/// command would have looked follow.
fn installed_hadoop(variables: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let mut homes: Vec<_> = ["HADOOP_HOME", "HADOOP_PREFIX"]
        .into_iter()
        .filter_map(|name| variables.get(name))
        .filter(|home| !home.is_empty())
        .map(PathBuf::from)
        .collect();
    let on_path = variables.get("PATH").into_iter().flat_map(std::env::split_paths).filter(|dir| dir.is_absolute());
    let command = homes
        .iter()
        .map(|home| home.join("bin"))
        .chain(on_path)
        .map(|dir| dir.join("hadoop"))
        .find(|path| path.is_file());
    let mut dirs = Vec::new();
    if let Some(command) = command {
        let output = std::process::Command::new(&command).arg("classpath").stdin(Stdio::null()).output();
        if let Some(output) = output.ok().filter(|output| output.status.success()) {
            dirs.extend(
                std::env::split_paths(String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default())
                    .filter(|dir| dir.is_dir()),
            );
        }
        homes.extend(command.canonicalize().ok().and_then(|real| Some(real.parent()?.parent()?.to_owned())));
    }
    dirs.extend(homes.iter().flat_map(|home| ["etc/hadoop", "conf"].map(|dir| home.join(dir))));
    dirs.push("/etc/hadoop/conf".into());
    dirs
}

/// Runs the script as `flume-ng` does, and takes over the environment that it leaves.
fn source(script: &Path) -> Result<()> {
    let bytes = match std::fs::read(script) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        read => read.with_context(|| format!("cannot read {}", script.display()))?,
    };
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n");
    let mut bash = std::process::Command::new("bash");
    let run = if text.as_bytes() == bytes {
        ". \"$0\""
    } else {
        // The script may hold secrets, and any user can read a command line.
        bash.env("MILLPOND_SCRIPT", text);
        "export -n MILLPOND_SCRIPT; eval \"$MILLPOND_SCRIPT\""
    };
    bash.arg("-c").arg(format!(
        "{run} >&2; export JAVA_OPTS FLUME_JAVA_OPTS FLUME_CLASSPATH HADOOP_HOME HADOOP_PREFIX HADOOP_CONF_DIR; env -0"
    ));
    let output = bash.arg(std::path::absolute(script)?).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run bash for {}", script.display()))?;
    ensure!(
        !output.stdout.is_empty(),
        "{} ended the shell ({}). Correct it, or move it away",
        script.display(),
        output.status
    );
    for setting in output.stdout.split(|byte| *byte == 0) {
        if let Some(equals @ 1..) = memchr::memchr(b'=', setting) {
            set_variable(OsStr::from_bytes(&setting[..equals]), OsStr::from_bytes(&setting[equals + 1..]));
        }
    }
    Ok(())
}

/// The HDFS client and the Kerberos library take some settings only from the environment.
fn set_variable(name: &OsStr, value: &OsStr) {
    // SAFETY: commands call `prepare` first, before the runtime or the log starts a thread.
    unsafe { std::env::set_var(name, value) }
}

/// Words that belong to no option. Flume ignores them, as the last one in `-Dflume.root.logger=INFO, console`.
#[derive(clap::Args)]
pub struct StrayWords {
    #[arg(hide = true)]
    words: Vec<String>,
}

impl StrayWords {
    /// Without a file, the word is more likely the file, and the demo configuration must not run in its place.
    pub fn warning(&self, configuration: &Configuration) -> Result<Option<String>> {
        let Some(word) = self.words.first() else { return Ok(None) };
        ensure!(!configuration.files.is_empty(), "`{word}` is no option. The configuration file is named with -f FILE");
        let remedy = "If they belong to a -D option, remove the blank before them";
        Ok(Some(format!("these words on the command line are ignored: {}. {remedy}", self.words.join(" "))))
    }
}
