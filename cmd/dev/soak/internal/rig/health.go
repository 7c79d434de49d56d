package rig

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/weir/weir/internal/retry"
)

const webhookShards = 32

// Await looks twice a second until there are no problems, a part has crashed or the rig's patience ends.
// It returns the problems that it last saw.
func (r *Rig) Await(ctx context.Context, look func(context.Context) (problems []string)) []string {
	deadline := time.Now().Add(r.cfg.Patience)
	for {
		problems := look(ctx)
		if len(problems) == 0 || time.Now().After(deadline) || len(r.Crashes()) > 0 || retry.Sleep(ctx, 500*time.Millisecond) != nil {
			return problems
		}
	}
}

// AwaitHealth waits until every part is healthy at once, and otherwise returns what is wrong.
func (r *Rig) AwaitHealth(ctx context.Context) []string {
	return r.Await(ctx, func(ctx context.Context) []string { return append(r.redisProblems(ctx), r.weirProblems(ctx)...) })
}

// primary returns the Redis that is the only primary and has the other as its replica.
func (r *Rig) primary(ctx context.Context) (string, error) {
	for i, name := range redisNames {
		other := redisNames[1-i]
		if strings.Contains(r.redis[name].Info(ctx, "replication").Val(), "role:master") &&
			strings.Contains(r.redis[other].Info(ctx, "replication").Val(), "master_link_status:up") {
			return name, nil
		}
	}
	return "", fmt.Errorf("%v are not a primary and its replica", redisNames)
}

func (r *Rig) redisProblems(ctx context.Context) (problems []string) {
	primary, err := r.primary(ctx)
	if err != nil {
		return []string{err.Error()}
	}
	for _, name := range sentinelNames {
		info := r.redis[name].Info(ctx, "sentinel").Val()
		if !strings.Contains(info, "status=ok,address="+loopback(r.endpoints[primary].relayed)) ||
			!strings.Contains(info, "sentinels="+strconv.Itoa(len(sentinelNames))) {
			problems = append(problems, name+" does not know the primary and the other Sentinels")
		}
	}
	return problems
}

func (r *Rig) weirProblems(ctx context.Context) (problems []string) {
	var shards float64
	for _, name := range weirNames {
		if _, err := r.get(ctx, name, "/ready"); err != nil {
			problems = append(problems, fmt.Sprintf("%s is not ready: %v", name, err))
			continue
		}
		gauges, err := r.gauges(ctx, name)
		if err != nil || gauges["weir_store_up"] != 1 {
			problems = append(problems, name+" does not report that Redis works")
		}
		shards += gauges["weir_webhook_shards"]
	}
	if shards != webhookShards {
		problems = append(problems, fmt.Sprintf("the workers hold %v webhook shards of %d", shards, webhookShards))
	}
	return problems
}

func (r *Rig) get(ctx context.Context, weir, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+loopback(r.endpoints[weir].direct)+path, nil)
	if err != nil {
		return "", err
	}
	request.Header.Set("Accept-Encoding", "identity") // Compressing would cost more than the rest of the request.
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %q", response.Status, body)
	}
	return string(body), err
}

// gauges returns each gauge of a Weir, added up over its labels.
func (r *Rig) gauges(ctx context.Context, weir string) (map[string]float64, error) {
	text, err := r.get(ctx, weir, "/metrics")
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	sums := map[string]float64{}
	for name, family := range families {
		for _, metric := range family.GetMetric() {
			sums[name] += metric.GetGauge().GetValue()
		}
	}
	return sums, err
}
