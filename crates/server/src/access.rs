//! Who may call the server.
//!
//! Any page in the user's browser can send requests to loopback. `Origin` gives away a page of another site, and `Host`
//! gives away one whose name was made to point here.

use crate::error::{Refusal, Result};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header, uri::Authority};
use std::net::IpAddr;
use subtle::ConstantTimeEq;
use tensorite::ensure;
use tower_http::cors::{AllowHeaders, CorsLayer};

/// The key, the names and the sites that a server accepts.
pub struct Access {
    is_local: bool,
    key: Option<String>,
    hosts: Vec<String>,
    origins: Vec<HeaderValue>,
}

impl Access {
    /// For a server at `address`, which also goes by the names `hosts`, and which pages of `origins` may call.
    pub fn new(
        address: IpAddr,
        key: Option<String>,
        hosts: Vec<String>,
        origins: &[String],
    ) -> tensorite::Result<Self> {
        let is_fit = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(key.as_ref().is_none_or(is_fit), "the API key must be one or more ASCII characters, and no space");
        for host in &hosts {
            let is_name = host.parse::<Authority>().is_ok_and(|own| own.host() == host && !host.contains('*'));
            ensure!(is_name || host.parse::<IpAddr>().is_ok(), "a host is a name with no port, and {host:?} is not");
        }
        let mut allowed = Vec::new();
        for origin in origins {
            let text = origin.trim_end_matches('/').to_ascii_lowercase();
            let is_site = text.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/");
            ensure!(is_site && !text.contains('*'), "an origin is like http://localhost:3000, and {origin:?} is not");
            allowed.extend(HeaderValue::try_from(text));
        }
        Ok(Self { is_local: address.is_loopback(), key, hosts, origins: allowed })
    }

    pub(crate) fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let forbid = |name: &str, value: &str| {
            let flag = name.to_lowercase();
            let message = format!("the {name} \"{value:.200}\" is not allowed; the server's --allow-{flag} allows one");
            Err(Refusal::new(StatusCode::FORBIDDEN, message))
        };
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        if !host.parse::<Authority>().is_ok_and(|own| self.goes_by(own.host())) {
            return forbid("Host", host);
        }
        for origin in headers.get_all(header::ORIGIN).iter().filter(|origin| !self.origins.contains(origin)) {
            let origin = origin.to_str().unwrap_or_default();
            let site = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
            if !site.is_some_and(|site| site.eq_ignore_ascii_case(host)) {
                return forbid("Origin", origin);
            }
        }
        Ok(())
    }

    fn goes_by(&self, name: &str) -> bool {
        let name = name.trim_matches(['[', ']']);
        let is_listed =
            self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name));
        let is_address = name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || !self.is_local);
        // A server on a network has names that it cannot know, and another site's page does not have its key.
        is_listed || is_address || !self.is_local && self.key.is_some()
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        if bearer.into_iter().chain(text("x-api-key")).any(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong: send it as \"Authorization: Bearer KEY\" or \"x-api-key: KEY\"";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, message))
    }

    pub(crate) fn cors(&self) -> CorsLayer {
        let cors = CorsLayer::new().allow_origin(self.origins.clone()).allow_methods([Method::GET, Method::POST]);
        cors.allow_headers(AllowHeaders::mirror_request())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_a_network_takes_any_name_only_with_a_key() {
        let access = |key: Option<&str>| Access::new([0; 4].into(), key.map(String::from), vec!["box".into()], &[]);
        let (open, keyed) = (access(None).unwrap(), access(Some("k")).unwrap());
        assert!(open.goes_by("192.0.2.1") && open.goes_by("BOX") && !open.goes_by("site.example"));
        assert!(keyed.goes_by("site.example"));
    }
}
