//! An agent's settings as text. Some servers pass none on, so each has an environment variable too.

use std::{collections::BTreeMap, env, str::FromStr, time::Duration};

use super::error::{Error, Result};
use crate::rdma::{Mode, Options, Transport};

/// The name of each parameter. In capitals, it follows `GDR_WINDOW_NIXL_` in its variable.
pub const PARAMETERS: [&str; 10] = [
    "address",
    "advertise",
    "transport",
    "plaintext",
    "timeout",
    "sockets",
    "max_connections",
    "mode",
    "traffic_class",
    "pcie_mapping",
];

/// How to set an [`Agent`](super::Agent) up.
#[derive(Clone, Debug)]
pub struct Parameters {
    /// The settings of its endpoint.
    pub options: Options,
    /// The address, host or network interface on which it listens. The default is every address.
    pub address: Option<String>,
    /// The host that its metadata names. The default is each address on which it listens.
    pub advertise: Option<String>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            // Each GPU of a cluster has an agent, and any of them may call on this one.
            options: Options::new().max_connections(4096),
            address: None,
            advertise: None,
        }
    }
}

impl Parameters {
    /// Reads pairs of a name and a value. One that is absent or empty comes from its variable.
    ///
    /// # Errors
    ///
    /// A name is not one of the [`PARAMETERS`], or a value does not suit it.
    pub fn parse(given: &[(&str, &str)]) -> Result<Self> {
        let variable = |name: &str| env::var_os(name).map(|value| value.to_string_lossy().into());
        Self::parse_with(given, variable)
    }

    fn parse_with(
        given: &[(&str, &str)],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let is_set = |value: &str| !value.trim().is_empty();
        // Each value is kept with its name as the user wrote that, for the error.
        let mut values = BTreeMap::new();
        for name in PARAMETERS {
            let source = format!("GDR_WINDOW_NIXL_{}", name.to_ascii_uppercase());
            if let Some(value) = variable(&source).filter(|value| is_set(value)) {
                values.insert(name.to_owned(), (source, value));
            }
        }
        for &(name, value) in given.iter().filter(|(_, value)| is_set(value)) {
            let known = name.trim().to_ascii_lowercase().replace('-', "_");
            if !PARAMETERS.contains(&&*known) {
                // The error leaves the value out, since that may be a key.
                let reason = format!("{name:?} is not one of {}", PARAMETERS.join(", "));
                return Err(Error::invalid("parameter", reason));
            }
            values.insert(known, (name.into(), value.into()));
        }
        let mut parameters = Self::default();
        for (name, (source, value)) in values {
            parameters = parameters.set(&name, value.trim()).map_err(|expected| {
                Error::invalid(
                    "parameter",
                    format!("{source} is {value:?}, and must be {expected}"),
                )
            })?;
        }
        Ok(parameters)
    }

    /// Sets one of the [`PARAMETERS`]. Its error says which values are valid.
    fn set(mut self, name: &str, value: &str) -> Result<Self, &'static str> {
        let word = &*value.to_ascii_lowercase();
        let options = self.options.clone();
        match (name, word) {
            ("address", _) => self.address = Some(value.into()),
            ("advertise", _) => self.advertise = Some(value.into()),
            ("transport" | "mode", "auto") => {}
            ("transport", "verbs") => self.options = options.transport(Transport::Verbs),
            ("transport", "tcp") => self.options = options.transport(Transport::Tcp),
            ("transport", _) => return Err("auto, verbs or tcp"),
            ("mode", "direct") => self.options = options.mode(Mode::Direct),
            ("mode", "staged") => self.options = options.mode(Mode::Staged),
            ("mode", "host") => self.options = options.mode(Mode::Host),
            ("mode", _) => return Err("auto, direct, staged or host"),
            ("plaintext", _) => self.options = options.plaintext(switch(word)?),
            ("pcie_mapping", _) => self.options = options.pcie_mapping(switch(word)?),
            ("timeout", _) => self.options = options.timeout(seconds(word)?),
            ("sockets", _) => self.options = options.sockets(whole_number(word)?),
            ("max_connections", _) => self.options = options.max_connections(whole_number(word)?),
            // Only `traffic_class` is left.
            _ => self.options = options.traffic_class(word.parse().or(Err("from 0 to 255"))?),
        }
        Ok(self)
    }
}

fn switch(word: &str) -> Result<bool, &'static str> {
    crate::api::environment::switch(word).ok_or("true or false")
}

fn whole_number<T: FromStr>(word: &str) -> Result<T, &'static str> {
    word.parse().or(Err("a whole number"))
}

fn seconds(word: &str) -> Result<Duration, &'static str> {
    let number = word.parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("a number of seconds, with no unit")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_read_as_people_type_it_and_overrides_its_variable() {
        let variable = |name: &str| match name {
            "GDR_WINDOW_NIXL_TRANSPORT" => Some("verbs".into()),
            "GDR_WINDOW_NIXL_PLAINTEXT" => Some(" Yes\n".into()),
            "GDR_WINDOW_NIXL_ADDRESS" => Some(" ".into()),
            _ => None,
        };
        let given = [
            (" Transport", "TCP "),
            ("plaintext", ""),
            ("Max-Connections", "9"),
            ("timeout", "1.5"),
            ("traffic_class", "106"),
            ("advertise", " Node7 "),
        ];
        let parameters = Parameters::parse_with(&given, variable).unwrap();
        assert_eq!(parameters.address, None);
        assert_eq!(parameters.advertise.unwrap(), "Node7");
        let settings = parameters.options.settings();
        assert_eq!(settings.transport, Some(Transport::Tcp));
        assert!(settings.plaintext);
        assert_eq!(settings.max_connections, 9);
        assert_eq!(settings.timeout.as_millis(), 1500);
        assert_eq!(settings.traffic_class, Some(106));
    }

    #[test]
    fn a_bad_parameter_is_named_as_it_was_given() {
        let error = |given: &[_]| {
            let variable = |name: &str| name.ends_with("_MODE").then(|| "fast".into());
            Parameters::parse_with(given, variable)
                .unwrap_err()
                .to_string()
        };
        assert!(error(&[]).contains("GDR_WINDOW_NIXL_MODE is \"fast\", and must be auto, direct"));
        assert!(error(&[("mode", "host"), ("timeout", "5ms")]).contains("with no unit"));
        assert!(error(&[("mode", "host"), ("timeout", "-1")]).contains("number of seconds"));
        let unknown = error(&[("key", "hunter2")]);
        assert!(
            unknown.contains("\"key\" is not one of address, ") && !unknown.contains("hunter2")
        );
    }
}
