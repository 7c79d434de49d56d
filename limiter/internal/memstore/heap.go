package memstore

// indexedHeap is for use with container/heap. Each item records its own index, so that it can be
// moved or removed without a search.
type indexedHeap[T any] struct {
	items  []T
	before func(a, b T) bool
	index  func(T) *int32
}

// first returns the item that comes before all others, or the zero value if there is none.
func (h *indexedHeap[T]) first() (item T) {
	if len(h.items) > 0 {
		item = h.items[0]
	}
	return item
}

func (h *indexedHeap[T]) Len() int           { return len(h.items) }
func (h *indexedHeap[T]) Less(i, j int) bool { return h.before(h.items[i], h.items[j]) }

func (h *indexedHeap[T]) Swap(i, j int) {
	h.items[i], h.items[j] = h.items[j], h.items[i]
	*h.index(h.items[i]), *h.index(h.items[j]) = int32(i), int32(j)
}

func (h *indexedHeap[T]) Push(value any) {
	item, _ := value.(T)
	*h.index(item) = int32(len(h.items))
	h.items = append(h.items, item)
}

func (h *indexedHeap[T]) Pop() any {
	last := len(h.items) - 1
	item := h.items[last]
	clear(h.items[last:])
	h.items = h.items[:last]
	// Each tenant has a heap, so one that was once large must give its memory back.
	if len(h.items) < cap(h.items)/4 {
		h.items = append([]T(nil), h.items...)
	}
	return item
}
