package gateway

import "github.com/weir/weir/limiter/gateway/internal/envoy"

// EnvoyFile is one configuration file of Envoy's rate-limit service.
type EnvoyFile = envoy.File

// ImportEnvoy writes a policy that limits as the files do, with a note for each thing that differs.
func ImportEnvoy(files []EnvoyFile) (policy []byte, notes []envoy.Note, err error) {
	return envoy.Import(files)
}
