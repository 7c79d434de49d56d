package testenv

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// StartNginx runs nginx with the given content of its http block.
func StartNginx(t testing.TB, config string) *Process {
	t.Helper()
	program, dir := Program(t, "nginx"), t.TempDir()
	const frame = `daemon off; master_process off; pid nginx.pid; events {}
		http { access_log off; types { text/css css; } client_max_body_size 8m; %s %s }`
	var folders string
	for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		folders += kind + "_temp_path .; "
	}
	return Start(t, program, "-e", "stderr", "-p", dir, "-c", save(t, dir, "nginx.conf", fmt.Sprintf(frame, folders, config)))
}

// StartTraefik runs Traefik on one address, with a configuration for its file provider and any further
// flags. It contacts nobody.
func StartTraefik(t testing.TB, address, config string, flags ...string) *Process {
	t.Helper()
	return Start(t, Program(t, "traefik"), append([]string{
		"--entrypoints.web.address=" + address, "--providers.file.filename=" + save(t, t.TempDir(), "weir.yaml", config),
		"--global.checknewversion=false", "--global.sendanonymoususage=false",
	}, flags...)...)
}

// StartCaddy runs Caddy with the sites of a Caddyfile, on loopback and with nothing else turned on.
func StartCaddy(t testing.TB, sites string) *Process {
	t.Helper()
	program, dir := Program(t, "caddy"), t.TempDir()
	file := save(t, dir, "Caddyfile", "{\n\tadmin off\n\tauto_https off\n\tpersist_config off\n\tdefault_bind 127.0.0.1\n}\n"+sites)
	return Start(t, "env", "XDG_DATA_HOME="+dir, "XDG_CONFIG_HOME="+dir, program, "run", "--config", file)
}

func save(t testing.TB, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
